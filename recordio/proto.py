"""Protobuf classes with the same names, fields and wire format as those in `tf.train`."""

from recordio.format.messages import BytesList as BytesList
from recordio.format.messages import Example as Example
from recordio.format.messages import Feature as Feature
from recordio.format.messages import FeatureList as FeatureList
from recordio.format.messages import FeatureLists as FeatureLists
from recordio.format.messages import Features as Features
from recordio.format.messages import FloatList as FloatList
from recordio.format.messages import Int64List as Int64List
from recordio.format.messages import SequenceExample as SequenceExample
