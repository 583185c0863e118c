"""The protobuf classes for the schemas in the repository's `proto/` directory.

They are built from descriptors in a private pool, so they can't conflict with another package's
classes, and they do not depend on a particular version of protobuf's generated code.
"""

from typing import Any, TypeAlias

from google.protobuf import descriptor_pool, message_factory

from recordio.format.descriptors_pb2 import FILES

Message: TypeAlias = Any  # the fields exist only at run time

_pool: Any = descriptor_pool.DescriptorPool()
for _serialized_file in FILES:
    _pool.AddSerializedFile(_serialized_file)


def _create_message_class(name: str) -> Message:
    message_class = message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"recordio.{name}"))
    message_class.__module__ = __name__  # so that pickle can find it
    return message_class


BytesList = _create_message_class("BytesList")
FloatList = _create_message_class("FloatList")
Int64List = _create_message_class("Int64List")
Feature = _create_message_class("Feature")
Features = _create_message_class("Features")
FeatureList = _create_message_class("FeatureList")
FeatureLists = _create_message_class("FeatureLists")
Example = _create_message_class("Example")
SequenceExample = _create_message_class("SequenceExample")
Record = _create_message_class("Record")  # parses an Example or a SequenceExample, with bytes keys
TensorProto = _create_message_class("TensorProto")
