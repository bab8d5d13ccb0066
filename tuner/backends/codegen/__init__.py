"""The code generator that every target of TVM shares."""
