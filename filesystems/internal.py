"""Lists all that `tensor_io` and `env` may use of this package, beyond its public names and `errors`. It may change.

They import types and helpers by name, and call whatever touches a store as `fs.find`, `fs.discard` and so on.
"""

from .core import parallel, protobuf
from .core.backend import FileStat, Listing, Lock, WriteMode, as_bytes
from .core.backend import Reader as BackendReader
from .core.checks import explain_link, find_in_way, require_parent
from .core.conditions import ABSENT, ANY, Condition, as_seen, if_allowed
from .core.exports import publish_classes
from .core.failures import FailsWith, as_status, classify, described, reporting, require_options, require_type
from .core.fsync import sync_ancestors, sync_dir
from .core.lifecycle import Closing, after_fork, available_cores, finalize, is_forked_worker, settle_at_exit
from .core.location import Location
from .core.locks import BusyError, LockFile, has_ended
from .core.logs import logger, printable
from .core.paths import (
    PathArg,
    as_text,
    child_url,
    expand_home,
    hidden_name,
    is_path,
    new_token,
    staged_for,
    staging_name,
)
from .core.progress import SILENT, Bar, Meter, Progress, require_progress
from .core.protobuf import Message
from .core.rereading import rereading
from .core.sizes import format_size, parse_size
from .native.building import build, python_library
from .native.serving import Server
from .operations import layouts
from .operations.basic import (
    children,
    connect,
    create_dir,
    create_dirs,
    delete_dir,
    delete_file,
    discard,
    file_size,
    find,
    is_directory,
    is_link,
    limit_permissions,
    link,
    list_dir,
    list_if_few,
    list_if_present,
    missing_directories,
    stat,
)
from .operations.copying.comparing import have_same_bytes
from .operations.copying.copier import remove_if_empty, undoing
from .operations.copying.grouping import Records, checkpoints_among, older_layouts
from .operations.copying.guarding import Guards
from .operations.copying.pins import pinned_among, require_no_pins, require_pins_kept
from .operations.copying.renaming import remove_moved, rename
from .operations.copying.replacing import clear_journals
from .operations.copying.transfer import FileCopy, copy_file, duplicate
from .operations.identity import is_inside, is_same, may_overlap
from .operations.layouts import claimed_name
from .operations.self_test import Trial, expect, trials_for
from .operations.trees.globbing import glob
from .operations.trees.removal import TreeRemoval
from .operations.trees.walking import Tree, always, flat_listings, never, scan, with_stats
from .operations.urls.options import OPTIONS_VARIABLE, configure_from_text
from .operations.urls.places import require_meant, why_misplaced
from .operations.urls.registry import locate, locate_expanded, one_commit_locator, url_with_options
from .streams.raw import Sink, Source
from .streams.reading import RandomAccessFile, has_file_above, memory_region, open_if_file, open_unread, read_bytes
from .streams.spool import Spool
from .streams.writing import StagedFile, WritableFile

__all__ = [
    "ABSENT",
    "ANY",
    "OPTIONS_VARIABLE",
    "SILENT",
    "BackendReader",
    "Bar",
    "BusyError",
    "Closing",
    "Condition",
    "FailsWith",
    "FileCopy",
    "FileStat",
    "Guards",
    "Listing",
    "Location",
    "Lock",
    "LockFile",
    "Message",
    "Meter",
    "PathArg",
    "Progress",
    "RandomAccessFile",
    "Records",
    "Server",
    "Sink",
    "Source",
    "Spool",
    "StagedFile",
    "Tree",
    "TreeRemoval",
    "Trial",
    "WritableFile",
    "WriteMode",
    "after_fork",
    "always",
    "as_bytes",
    "as_seen",
    "as_status",
    "as_text",
    "available_cores",
    "build",
    "checkpoints_among",
    "child_url",
    "children",
    "claimed_name",
    "classify",
    "clear_journals",
    "configure_from_text",
    "connect",
    "copy_file",
    "create_dir",
    "create_dirs",
    "delete_dir",
    "delete_file",
    "described",
    "discard",
    "duplicate",
    "expand_home",
    "expect",
    "explain_link",
    "file_size",
    "finalize",
    "find",
    "find_in_way",
    "flat_listings",
    "format_size",
    "glob",
    "has_ended",
    "has_file_above",
    "have_same_bytes",
    "hidden_name",
    "if_allowed",
    "is_directory",
    "is_forked_worker",
    "is_inside",
    "is_link",
    "is_path",
    "is_same",
    "layouts",
    "limit_permissions",
    "link",
    "list_dir",
    "list_if_few",
    "list_if_present",
    "locate",
    "locate_expanded",
    "logger",
    "may_overlap",
    "memory_region",
    "missing_directories",
    "never",
    "new_token",
    "older_layouts",
    "one_commit_locator",
    "open_if_file",
    "open_unread",
    "parallel",
    "parse_size",
    "pinned_among",
    "printable",
    "protobuf",
    "publish_classes",
    "python_library",
    "read_bytes",
    "remove_if_empty",
    "remove_moved",
    "rename",
    "reporting",
    "require_meant",
    "require_no_pins",
    "require_options",
    "require_parent",
    "require_pins_kept",
    "require_progress",
    "require_type",
    "rereading",
    "scan",
    "settle_at_exit",
    "staged_for",
    "staging_name",
    "stat",
    "sync_ancestors",
    "sync_dir",
    "trials_for",
    "undoing",
    "url_with_options",
    "why_misplaced",
    "with_stats",
]
