"""The specs for features other than images. A spec says how a key is stored and decoded.

Read `base` first. `lists` has the specs for int64, float and bytes lists, `arrays` those for arrays
that are serialized in a bytes value, and `payload` the one for a record that is not parsed.
"""
