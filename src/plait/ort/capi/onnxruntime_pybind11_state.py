"""ONNX Runtime's exceptions, as names for those of Plait that arise in the same cases."""

from plait.support.errors import BackendError, InputError, ModelError, PlaitError, UnsupportedError

Fail = PlaitError
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = ModelError
NotImplemented = UnsupportedError
EngineError = EPFail = RuntimeException = BackendError
