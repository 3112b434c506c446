"""Walks a template and the stored tree side by side, and chooses the rule for each place. Start at `Walk.visit`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import Any, TypeAlias

from filesystems.errors import InvalidArgumentError

from ...core import kinds, limits, structure
from ...core.holders import ANOTHER_RANKS, SKIPPED, Apart, Fit, Holder, Loose, Source, Surroundings, UnfitError
from ...core.structure import ABSENT, Path, Ref, Tree, Typed, bare, child, restore_text
from ...frameworks import adapters, attributes, objects
from ...frameworks.per_rank import PerRank
from ..options import LoadOptions
from .arrays import Arrays
from .outcome import Build, Building, Misfit, Place, Restoring, keep
from .patterns import (
    holds_per_rank,
    holds_state,
    is_all_plain,
    is_anothers,
    made_like,
    pattern_for,
    takes_each_ranks,
    twin_for,
)
from .sources import Sources
from .stored import Stored, keyed_like, listed_like

_Matcher: TypeAlias = Callable[[Any, Tree, Path], Build]


class Walk:
    """Goes through a template and the stored tree side by side. Each place is matched in one of two ways:

    - By the template (`visit`), as for a model. All that it has must be stored, in the same shape and type.
    - By what is stored (`_take_like`), as for an optimizer, which has no state before its first step. All that is
      stored is taken, and the template only lends its classes, devices and shardings.

    A method is given a node of the template, the stored node at the same place or ABSENT, and that place's path. It
    adds what it finds to the public attributes, and gives a `Build`, since no tensor has been read yet.
    """

    def __init__(self, stored: Stored, options: LoadOptions, elsewhere: Set[str]) -> None:
        self._stored, self._may_cast, self._elsewhere = stored, options.cast, elsewhere
        self._subtree = (options.subtree,) if options.subtree else ()
        self._borrowers: list[Callable[[Sources], object]] = []
        self._lenders: list[tuple[Holder, Any, Tree]] = []
        self.placed: set[str] = set()  # the keys that have a place, whether they fit it or not
        self.further_values: set[str] = set()  # the labels of the plain values beyond the template's containers
        self.passed_over: set[str] = set()  # the labels of what a `PerRank` leaves to other ranks
        self.arrays = Arrays(stored, options)
        # The rest are as in `Match`.
        self.new_tensors: list[Ref] = []
        self.for_objects: set[str] = set()
        self.misfits: list[tuple[Misfit, str]] = []

    # By the template

    def visit(self, template: Any, node: Tree, path: Path) -> Build:
        """Matches any node of the template."""
        if len(path) > limits.NESTING:
            raise InvalidArgumentError(f"into is nested over {limits.NESTING} deep, or contains itself")
        if template is SKIPPED or template is ANOTHER_RANKS:
            keys = {ref.name for ref in structure.refs(node)}
            self.placed.update(keys)
            if template is ANOTHER_RANKS:
                self.passed_over |= keys | self.labels_of_values(node, path)
            return keep(None)
        if kinds.is_per_rank(node) and not (isinstance(template, Loose) or takes_each_ranks(template)):
            self.placed.update(ref.name for ref in structure.refs(node))
            self.misfits.append((Misfit.MISMATCHED, f"{structure.join(path)!r} is each rank's own: wrap it in PerRank"))
            return keep(template)
        if isinstance(template, Loose):
            return self._take_all_or_none(template.own, node, path) or keep(template.own)
        build = self._with_attributes(self._value, template, node, path) or self._value(template, node, path)
        return self._with_stateful_attributes(build, template, node, path)

    def _value(self, template: Any, node: Tree, path: Path) -> Build:
        """Matches a node apart from its attributes: as an object, a container, a plain value or an array."""
        template, make_target = template if isinstance(template, Apart) else (template, None)
        if holder := objects.holder_for_loading(template, node):
            return self._object(holder, template, node, path)
        framework = adapters.of(template)
        if framework is None and structure.children(template) is not None:
            return self._container(template, node, path, is_closed=structure.has_fields(template))
        node = self._stored.selection(self._stored.tensor_at(path) if node is ABSENT else node, path)
        if framework is None:
            return self._plain_value(template, node, path)
        if isinstance(node, dict) and node.keys() == {"value"}:  # an nnx variable, for `nnx.to_pure_dict`'s array
            node = node["value"]
        return self._array(Place(structure.join(path), framework, template, make_target), node)

    def _with_attributes(self, match_items: _Matcher, template: Any, node: Tree, path: Path) -> Build | None:
        """Matches a container that is stored with attributes, and takes all of those. None for any other node.

        `match_items` matches the container's items.
        """
        if not (parts := attributes.split(node)):
            return None
        stored_items, stored_attributes = parts
        at = (*path, kinds.ATTRIBUTES_KEY)
        if structure.children(template) is None:
            if (holder := objects.holder_of(template)) is None or holder.fit is Fit.LOOSE:
                return None
            if stored_attributes:  # a module or a namespace takes only the items
                self.misfits.append((Misfit.DROPPED, structure.join(at)))
            return match_items(template, stored_items, path)
        build_items = match_items(template, stored_items, path)
        own, shared, builds = attributes.of(template), attributes.shared(node), {}
        stored, linked = dict(structure.children(stored_attributes) or ()), self._aliases_to_link(template, node, path)
        for name, item in stored.items():
            is_stateful = name in own and holds_state(own[name])
            if is_stateful and name in linked:  # it is loaded under its other name
                self.visit(SKIPPED, item, (*at, name))
            elif is_stateful or (name in own and name in shared and name not in linked):  # others refer to it
                builds[name] = self.visit(own[name], item, (*at, name))
            elif (chosen := self._stored.selection(item, (*at, name))) is not ABSENT:
                builds[name] = self._take_attribute(own.get(name), chosen, (*at, name))
        return lambda building: attributes.restored(
            build_items(building), {name: build(building) for name, build in builds.items()}, node, linked
        )

    def _aliases_to_link(self, template: Any, node: Tree, path: Path) -> set[str]:
        """The attributes that were saved as other names for some value, and are to refer to it again.

        That leaves out one for which the template has an object of its own, such as a wrapper or a copy of a module.
        """
        if not (aliases := attributes.aliases(node)):
            return set()
        own, stored = attributes.of(template), self._stored
        its_aliases = attributes.aliases_among(own, dict(structure.children(template) or ()))
        in_both = its_aliases.keys() & kinds.aliases_in(template, own, node.notes).keys()
        is_whole = stored.selects_all or all(stored.are_selected(node, path))

        def is_linked(name: str) -> bool:
            if (value := child(child(node, kinds.ATTRIBUTES_KEY), name)) is ABSENT:  # an item's namesake
                return True
            if not holds_state(own.get(name)):
                return is_whole
            return name in in_both and stored.selection(value, (*path, kinds.ATTRIBUTES_KEY, name)) is not ABSENT

        return set(filter(is_linked, aliases))

    def _with_stateful_attributes(self, build: Build, template: Any, node: Tree, path: Path) -> Build:
        """Adds to `build` the template's attributes that hold state, but are not stored.

        Each is matched as any place is, and so is missing unless it is tied to what is stored.
        """
        if not (stateful := {name: each for name, each in attributes.of(template).items() if holds_state(each)}):
            return build
        if (holder := objects.holder_for_loading(template, node)) and not holder.goes_by_items:
            return build
        aliases = attributes.aliases_among(attributes.of(template), dict(structure.children(template) or ()))
        accounted_for = attributes.stored_names(node) | attributes.aliases(node) | aliases.keys()
        parts = {
            name: self.visit(attribute, ABSENT, (*path, kinds.ATTRIBUTES_KEY, name))
            for name, attribute in stateful.items()
            if name not in accounted_for
        }

        def build_whole(building: Building) -> Any:
            made = kinds.with_attributes(build(building), {name: part(building) for name, part in parts.items()})
            return attributes.moved_into(template, made)

        return build_whole

    def _note_missing(self, path: Path) -> None:
        if self._stored.selects_all:  # with `names`, the rest of the template is meant to stay as it is
            self.misfits.append((Misfit.MISSING_VALUE, structure.join(path)))

    def _note_unfit(self, name: str, error: UnfitError) -> None:
        self.misfits.append((Misfit.CASTABLE if error.is_castable else Misfit.MISMATCHED, f"{name!r} {error}"))

    def _plain_value(self, template: Any, node: Tree, path: Path) -> Build:
        """Matches a plain value, which gives way to whatever is stored. None also stands for one that may be absent."""
        if not structure.is_plain(template):
            cause = f"{structure.join(path)!r} in into is a {type(template).__name__}, which cannot be filled"
            raise InvalidArgumentError(f"{cause}: put None in its place, or give its class to register_type")
        if node is not ABSENT:
            return self._take(node, path)
        if template is not None:
            self._note_missing(path)
        return keep(template)

    def _array(self, array: Place, node: Tree) -> Build:
        """Matches an array, by the rules of `Arrays`."""
        if isinstance(ref := bare(node), Ref):
            self.placed.add(ref.name)
        try:
            return self.arrays.match(array, node, take=lambda text: self._take(text, ()))
        except UnfitError as error:
            self._note_unfit(array.name, error)
            return keep(array.value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{array.name!r} in into {error}") from error

    def _container(self, template: Any, node: Tree, path: Path, *, is_closed: bool) -> Build:
        """Matches item by item. A closed container, such as a dataclass, has no room for further items."""
        items, stored = list(structure.children(template) or ()), self._stored
        is_whole = stored.selects_all or (not isinstance(bare(node), dict) and stored.selection(node, path) is node)
        is_plain_sequence = is_whole and type(template) is not dict and is_all_plain(template)
        if (not items or is_plain_sequence) and not is_closed:
            return self._take_whole(template, node, path)
        node = keyed_like([key for key, _ in items], node)
        parts = {key: self.visit(item, child(node, key), (*path, key)) for key, item in items}
        parts |= self._further_items(template, bare(node), path, parts, is_closed)
        return lambda building: structure.rebuilt(template, {key: build(building) for key, build in parts.items()})

    def _further_items(
        self, template: Any, node: Tree, path: Path, matched: Container[Any], is_closed: bool
    ) -> dict[Any, Build]:
        """Takes the plain values that are stored beyond a container's items. A tensor there has no place."""
        if structure.is_plain(node) and node is not None:
            self.misfits.append((Misfit.DROPPED, structure.join(path)))
        further: dict[Any, Build] = {}
        is_sequence = isinstance(template, list | tuple) and isinstance(node, list | tuple)
        has_room = not is_closed and (is_sequence or isinstance(template, Mapping))
        for key, item in structure.children(node) or ():
            if key in matched:
                continue
            item = self._stored.selection(item, (*path, key))
            if item is ABSENT or structure.refs(item):
                if is_sequence:
                    has_room = False  # the items after it would move up
            elif not is_sequence and self._is_another_ranks(item, (*path, key)):
                continue
            elif has_room and not holds_per_rank(item):
                pattern = pattern_for(template[-1], item) if isinstance(template, list) and template else None
                further[key] = self._take_like(pattern, item, (*path, key))
            else:
                if is_sequence:
                    has_room = False
                self.misfits.append((Misfit.DROPPED, structure.join((*path, key))))
        return further

    def labels_of_values(self, node: Tree, path: Path) -> set[str]:
        """The labels by which ranks tell each other of the plain values in a node. A tensor's label is its key."""
        leaves = structure.leaves(node, (*self._subtree, *path))
        return {f"={structure.join(at)}" for at, leaf in leaves if structure.is_plain(leaf)}

    def _is_another_ranks(self, plain: Tree, path: Path) -> bool:
        """Notes plain values that the template lacks, and says whether other ranks have a place for them all.

        If this rank took such a value too, it would save it again later, and out of date.
        """
        labels = self.labels_of_values(plain, path)
        self.further_values |= labels
        return bool(labels) and all(label in self._elsewhere for label in labels)

    def _object(self, holder: Holder, value: Any, node: Tree, path: Path) -> Build:
        """Matches an object, such as a module or an optimizer.

        A *borrower*, which works on others' arrays as an optimizer does, waits until it is known what fills those.
        """
        if not (borrowed := holder.borrowed(value)):
            return self._fitted_object(holder, value, node, path, ())
        builds: list[Build] = []

        def visit(sources: Sources) -> None:
            builds.append(self._fitted_object(holder, value, node, path, list(map(sources.of, borrowed))))

        self._borrowers.append(visit)
        return lambda building: builds[0](building)

    def visit_borrowers(self) -> None:
        """Matches the objects that `_object` has put off. Call it once, after the rest of the template."""
        if self._borrowers:
            sources = Sources([(array.value, key) for array, key in self.arrays.targets], self._lenders)
            for visit in self._borrowers:
                visit(sources)

    def _fitted_object(self, holder: Holder, value: Any, node: Tree, path: Path, sources: Sequence[Source]) -> Build:
        """Matches an object's state. Its holder gives a template for that, and says which of the two ways applies."""
        name, stored = structure.join(path), self._stored
        if node is ABSENT and not self._stored.is_nested:
            node = self._stored.branch_at(path) or ABSENT
        # Asked now, since the tree that an optimizer's holder gives back has other paths.
        chosen = stored.are_selected(node, path) if sources and not (stored.selects_all or node is ABSENT) else []
        if sources and not (stored.selects_all or any(chosen)):
            return keep(value)
        around = Surroundings(stored.specs, sources, bool(self._may_cast), stored.selects_all)
        try:
            template, node = holder.fitted(value, node, around)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name!r} in into {error}") from error
        except UnfitError as error:
            self.placed.update(ref.name for ref in structure.refs(node))
            self._note_unfit(name, error)
            return keep(value)
        self._lenders.append((holder, value, node))
        state, first_new = holder.state_in(node), len(self.new_tensors)
        if holder.fit is not Fit.LOOSE:  # by the template, as for a module; otherwise by what is stored
            build_state = self._container(template, state, path, is_closed=holder.fit is Fit.CLOSED)
        elif not path and is_anothers(template, state):
            self.misfits += [(Misfit.MISSING_VALUE, str(key)) for key in template]
            return keep(value)
        elif chosen and all(chosen):  # `names` selects all of a borrower's state
            build_state = self._take_like(template, state, path)
        elif taken := self._take_all_or_none(template, state, path):
            build_state = taken
        else:
            return keep(value)
        if holder.order is None:  # it makes a new object
            return lambda building: holder.restore(value, build_state(building), node)
        self.for_objects.update(ref.name for ref in self.new_tensors[first_new:])

        def build(building: Building) -> Any:
            building.restorings.append(Restoring(name, holder, value, build_state(building), node))
            return value

        return build

    # By what is stored

    def _take(self, node: Tree, path: Path) -> Build:
        """Takes a stored node as a load without `into` would, but of a `PerRank` only this rank's value."""
        if kinds.is_per_rank(node):
            return self.visit(PerRank(None), node, path)
        if holds_per_rank(node):
            items = {key: self._take(item, (*path, key)) for key, item in structure.children(bare(node)) or ()}
            return lambda building: objects.revived(
                node, structure.rebuilt(bare(node), {key: build(building) for key, build in items.items()})
            )
        refs = structure.refs(node)
        self.new_tensors += refs
        self.placed.update(ref.name for ref in refs)
        return lambda building: structure.put_together(
            node, lambda ref: restore_text(building.new_tensors[ref.name], ref.text), objects.revive
        )

    def _take_whole(self, template: Any, node: Tree, path: Path) -> Build:
        """Takes what is stored for an empty container, or for a list of plain values, whose length is itself state."""
        if not self._stored.is_nested and path and isinstance(template, dict):
            node = self._stored.branch_at(path)
        if (node := self._stored.selection(node, path)) is ABSENT:
            if len(template):
                self._note_missing(path)
            return keep(template)
        build_value = self._take_like(template, node, path)

        def build(building: Building) -> Any:
            """An empty dict or list is filled in place, since the user may hold it."""
            value = build_value(building)
            if isinstance(template, dict) and isinstance(value, dict) and not template:
                template.update(value)
            elif isinstance(template, list) and isinstance(value, list) and not template:
                template.extend(value)
            else:
                return value
            return value if isinstance(node, Typed) and type(template) is dict else template

        return build

    def _take_all_or_none(self, template: Any, node: Tree, path: Path) -> Build | None:
        """Takes a state of which a part would be no use. None if it is not stored, or not all selected."""
        node = self._stored.tensor_at(path) if node is ABSENT else node
        if node is ABSENT:
            self._note_missing(path)
            return None
        chosen = [True] if self._stored.selects_all else self._stored.are_selected(node, path)
        if not any(chosen):
            return None
        if not all(chosen):
            cause = f"{structure.join(path)!r} can only be loaded whole, and names selects a part"
            self.misfits.append((Misfit.MISMATCHED, cause))
            return None
        return self._take_like(template, node, path)

    def _take_attribute(self, template: Any, node: Tree, path: Path) -> Build:
        """Takes a stored attribute in the template's class of container, as no `load_state_dict` converts it."""
        if build_all := self._with_attributes(self._take_attribute, template, node, path):
            return build_all
        build = self._take_like(template, node, path, take_item=self._take_attribute)
        return lambda building: made_like(template, build(building))

    def _take_like(self, template: Any, node: Tree, path: Path, *, take_item: _Matcher | None = None) -> Build:
        """Takes all that is stored. The template lends its classes, and its arrays' devices and shardings."""
        if kinds.is_per_rank(node) and not isinstance(template, PerRank):
            return self._take(node, path)
        if build_all := self._with_attributes(self._take_like, template, node, path):
            return build_all
        node = keyed_like(list(template), node) if isinstance(template, Mapping) else listed_like(template, node)
        holder, content = objects.holder_for_loading(template, node), bare(node)
        is_dict = isinstance(template, dict) and (holder is None or holder.fit is Fit.OPEN)
        if holder and not is_dict and content is not None:
            return self._object(holder, template, node, path)
        framework, has_fields = adapters.of(template), structure.has_fields(template)
        own = {} if framework else dict(structure.children(template) or ())
        if has_fields and not (isinstance(content, dict) and content.keys() == own.keys()):  # its class does not fit
            return self.visit(template, node, path) if isinstance(content, dict) else self._take(node, path)
        if framework and isinstance(node, Ref):
            twin = twin_for(framework, template, self._stored.specs[node.name])
            if twin is None:
                return self._take(node, path)
            return self._array(Place(structure.join(path), framework, twin), node)
        if not own or structure.children(content) is None:
            return self._take(node, path)
        take = take_item or self._take_like
        parts = {}
        for key, item in structure.children(content) or ():
            is_beyond = key not in own and isinstance(template, list)
            parts[key] = take(pattern_for(template[-1], item) if is_beyond else own.get(key), item, (*path, key))

        def build(building: Building) -> Any:
            if has_fields:
                return structure.rebuilt(template, {key: parts[key](building) for key in own})
            items = {key: part(building) for key, part in parts.items()}
            is_counter = type(template) is collections.Counter and type(node) is dict  # another format lost its class
            if is_counter:
                return collections.Counter(items)
            return objects.revived(node, structure.rebuilt(content, items))

        return build
