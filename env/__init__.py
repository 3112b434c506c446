"""TensorFlow's C-style calls, with their names and argument order.

A call that takes a status takes it last, puts its outcome there, and returns None on failure unless it says otherwise.
A call without a status raises.

What C would write through an output pointer is returned. Using a deleted handle is FAILED_PRECONDITION, and deleting
None does nothing.

Start reading in `calls/status` and `calls/files`. `calls` has the public calls, `core` the tensors' memory and types,
`runtime` what executes operations, and `native` the library that C programs link.
"""

from filesystems import __version__ as __version__
from filesystems.internal import publish_classes

from .calls.attrs import *
from .calls.checkpoints import *
from .calls.datatypes import *
from .calls.devices import *
from .calls.eager import *
from .calls.files import *
from .calls.functions import *
from .calls.graphs import *
from .calls.ops import *
from .calls.optimizers import *
from .calls.shapes import *
from .calls.status import *
from .calls.system import *
from .calls.tapes import *
from .calls.tensors import *
from .core.datatypes import TF_DataType
from .core.declarations import TFE_AttrDef, TFE_InputDef, TFE_OutputDef

__all__ = [
    "TFE_CUSTOM_DEVICE_VERSION", "TF_ABORTED", "TF_ALREADY_EXISTS", "TF_ATTR_BOOL", "TF_ATTR_FLOAT", "TF_ATTR_FUNC",
    "TF_ATTR_INT", "TF_ATTR_PLACEHOLDER", "TF_ATTR_SHAPE", "TF_ATTR_STRING", "TF_ATTR_TENSOR", "TF_ATTR_TYPE",
    "TF_BFLOAT16", "TF_BOOL", "TF_CANCELLED", "TF_COMPLEX", "TF_COMPLEX64", "TF_COMPLEX128", "TF_DATA_LOSS",
    "TF_DEADLINE_EXCEEDED", "TF_DOUBLE", "TF_FAILED_PRECONDITION", "TF_FLOAT", "TF_FLOAT4_E2M1FN",
    "TF_FLOAT8_E4M3B11FNUZ", "TF_FLOAT8_E4M3FN", "TF_FLOAT8_E4M3FNUZ", "TF_FLOAT8_E5M2", "TF_FLOAT8_E5M2FNUZ",
    "TF_HALF", "TF_INT2", "TF_INT4", "TF_INT8", "TF_INT16", "TF_INT32", "TF_INT64", "TF_INTERNAL",
    "TF_INVALID_ARGUMENT", "TF_NOT_FOUND", "TF_OK", "TF_OUT_OF_RANGE", "TF_PERMISSION_DENIED", "TF_QINT8", "TF_QINT16",
    "TF_QINT32", "TF_QUINT8", "TF_QUINT16", "TF_RESOURCE", "TF_RESOURCE_EXHAUSTED", "TF_STRING", "TF_UINT2", "TF_UINT4",
    "TF_UINT8", "TF_UINT16", "TF_UINT32", "TF_UINT64", "TF_UNAUTHENTICATED", "TF_UNAVAILABLE", "TF_UNIMPLEMENTED",
    "TF_UNKNOWN", "TF_VARIANT", "TFE_AttrDef", "TFE_Context", "TFE_ContextAddFunction", "TFE_ContextAddFunctionDef",
    "TFE_ContextClearCaches", "TFE_ContextHasFunction", "TFE_ContextListDevices", "TFE_ContextOptions",
    "TFE_ContextOptionsSetKeyValueStore", "TFE_ContextRemoveFunction", "TFE_CreatePackedTensorHandle",
    "TFE_CustomDevice", "TFE_CustomDeviceTensorHandleMethods", "TFE_DeleteConfigKeyValue", "TFE_DeleteContext",
    "TFE_DeleteContextOptions", "TFE_DeleteOp", "TFE_DeleteTape", "TFE_DeleteTensorDebugInfo", "TFE_DeleteTensorHandle",
    "TFE_Execute", "TFE_ForwardOperation", "TFE_GetConfigKeyValue", "TFE_GetExecutedOpNames", "TFE_HandleFromDLPack",
    "TFE_HandleToDLPack", "TFE_InferShapes", "TFE_InputDef", "TFE_InsertConfigKeyValue", "TFE_IsCustomDevice",
    "TFE_NewContext", "TFE_NewContextOptions", "TFE_NewCustomDeviceTensorHandle", "TFE_NewOp", "TFE_NewTape",
    "TFE_NewTapeContext", "TFE_NewTensorHandle", "TFE_NumericalGradient", "TFE_Op", "TFE_OpAddAttrs", "TFE_OpAddInput",
    "TFE_OpAddInputList", "TFE_OpAttrs", "TFE_OpAttrsSerialize", "TFE_OpGetAttrType", "TFE_OpGetAttrs",
    "TFE_OpGetContext", "TFE_OpGetDevice", "TFE_OpGetFlatInput", "TFE_OpGetFlatInputCount", "TFE_OpGetInputLength",
    "TFE_OpGetName", "TFE_OpGetOutputLength", "TFE_OpNameGetAttrType", "TFE_OpReset", "TFE_OpSetAttrBool",
    "TFE_OpSetAttrBoolList", "TFE_OpSetAttrFloat", "TFE_OpSetAttrFloatList", "TFE_OpSetAttrFunction",
    "TFE_OpSetAttrFunctionList", "TFE_OpSetAttrFunctionName", "TFE_OpSetAttrInt", "TFE_OpSetAttrIntList",
    "TFE_OpSetAttrShape", "TFE_OpSetAttrShapeList", "TFE_OpSetAttrString", "TFE_OpSetAttrStringList",
    "TFE_OpSetAttrTensor", "TFE_OpSetAttrType", "TFE_OpSetAttrTypeList", "TFE_OpSetDevice", "TFE_OutputDef",
    "TFE_ParallelDevicePack", "TFE_ParallelDeviceUnpack", "TFE_RegisterCustomDevice", "TFE_RegisterGradient",
    "TFE_RegisterOp", "TFE_RegisterParallelDevice", "TFE_Tape", "TFE_TapeComputeGradient", "TFE_TapeRecordOperation",
    "TFE_TapeWatch", "TFE_TensorDebugInfo", "TFE_TensorDebugInfoOnDeviceDim", "TFE_TensorDebugInfoOnDeviceNumDims",
    "TFE_TensorHandle", "TFE_TensorHandleBackingDeviceName", "TFE_TensorHandleCopySharingTensor",
    "TFE_TensorHandleCopyToDevice", "TFE_TensorHandleDataType", "TFE_TensorHandleDeviceName",
    "TFE_TensorHandleDevicePointer", "TFE_TensorHandleDim", "TFE_TensorHandleNumDims", "TFE_TensorHandleNumElements",
    "TFE_TensorHandleResolve", "TFE_TensorHandleTensorDebugInfo", "TF_AddFunctionParameter", "TF_AllocateTensor",
    "TF_AppendWritableFile", "TF_AttrMetadata", "TF_AttrType", "TF_Buffer", "TF_CheckpointReader",
    "TF_CheckpointReaderGetTensor", "TF_CheckpointReaderGetVariable", "TF_CheckpointReaderGetVariableDataType",
    "TF_CheckpointReaderGetVariableNumDims", "TF_CheckpointReaderGetVariableShape", "TF_CheckpointReaderHasTensor",
    "TF_CheckpointReaderSize", "TF_CheckpointWriter", "TF_CheckpointWriterAbort", "TF_CheckpointWriterAddTensor",
    "TF_CheckpointWriterFinish", "TF_CloseRandomAccessFile", "TF_CloseWritableFile", "TF_Code", "TF_CopyFile",
    "TF_CreateDir", "TF_CreateFunction", "TF_DataType", "TF_DataTypeSize", "TF_DefaultThreadOptions", "TF_DeleteBuffer",
    "TF_DeleteCheckpointReader", "TF_DeleteCheckpointWriter", "TF_DeleteDeviceList", "TF_DeleteDir", "TF_DeleteFile",
    "TF_DeleteFunction", "TF_DeleteRecursively", "TF_DeleteShapeAndTypeList", "TF_DeleteShapeAndTypeListArray",
    "TF_DeleteStatus", "TF_DeleteTensor", "TF_DeviceList", "TF_DeviceListCount", "TF_DeviceListName",
    "TF_DeviceListType", "TF_Dim", "TF_FileExists", "TF_FileStat", "TF_FileStatistics", "TF_FinalizeFunction",
    "TF_FlushWritableFile", "TF_ForEachPayload", "TF_Function", "TF_FunctionImportFunctionDef", "TF_FunctionName",
    "TF_FunctionToFunctionDef", "TF_GetBuffer", "TF_GetChildren", "TF_GetCode", "TF_GetFetchNodesList",
    "TF_GetFileSize", "TF_GetLocalTempDirectories", "TF_GetMatchingPaths", "TF_GetNodesToPreserveList",
    "TF_GetNumberAttrForOpListInput", "TF_GetSymbolFromLibrary", "TF_GetTempFileName", "TF_GraphNextOperation",
    "TF_GraphOperationByName", "TF_GrapplerItem", "TF_IsDirectory", "TF_JoinThread", "TF_LoadSharedLibrary",
    "TF_Message", "TF_NewAppendableFile", "TF_NewBuffer", "TF_NewBufferFromString", "TF_NewCheckpointReader",
    "TF_NewCheckpointWriter", "TF_NewRandomAccessFile", "TF_NewReadOnlyMemoryRegionFromFile", "TF_NewShapeAndTypeList",
    "TF_NewStatus", "TF_NewTensor", "TF_NewWritableFile", "TF_NowMicros", "TF_NowNanos", "TF_NowSeconds", "TF_NumDims",
    "TF_Operation", "TF_OperationDevice", "TF_OperationGetAttrBool", "TF_OperationGetAttrBoolList",
    "TF_OperationGetAttrFloat", "TF_OperationGetAttrFloatList", "TF_OperationGetAttrInt", "TF_OperationGetAttrIntList",
    "TF_OperationGetAttrMetadata", "TF_OperationGetAttrName", "TF_OperationGetAttrNameLength",
    "TF_OperationGetAttrShape", "TF_OperationGetAttrShapeList", "TF_OperationGetAttrString",
    "TF_OperationGetAttrStringList", "TF_OperationGetAttrTensor", "TF_OperationGetAttrTensorList",
    "TF_OperationGetAttrTensorShapeProto", "TF_OperationGetAttrTensorShapeProtoList", "TF_OperationGetAttrType",
    "TF_OperationGetAttrTypeList", "TF_OperationGetAttrValueProto", "TF_OperationGetNumAttrs", "TF_OperationName",
    "TF_OperationOpType", "TF_RandomAccessFileHandle", "TF_ReadRandomAccessFile", "TF_RecursivelyCreateDir",
    "TF_RegisterGraphOptimizer", "TF_RenameFile", "TF_SetPayload", "TF_SetShape", "TF_SetStatus",
    "TF_SetStatusFromIOError", "TF_ShapeAndType", "TF_ShapeAndTypeList", "TF_ShapeAndTypeListSetDtype",
    "TF_ShapeAndTypeListSetShape", "TF_ShapeAndTypeListSetUnknownShape", "TF_StartThread", "TF_Status",
    "TF_StringStream", "TF_StringStreamDone", "TF_StringStreamNext", "TF_SyncWritableFile", "TF_TellWritableFile",
    "TF_Tensor", "TF_TensorBitcastFrom", "TF_TensorByteSize", "TF_TensorData", "TF_TensorDefaultAlignment",
    "TF_TensorElementCount", "TF_TensorIsAligned", "TF_TensorMaybeMove", "TF_TensorType", "TF_Thread",
    "TF_ThreadOptions", "TF_TriState", "TF_TriState_Default", "TF_TriState_Off", "TF_TriState_On",
    "TF_WritableFileHandle", "TP_Optimizer", "TP_OptimizerConfigs", "TP_OptimizerRegistrationParams",
]  # fmt: skip

publish_classes(__name__)
