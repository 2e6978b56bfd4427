"""The classes that users subclass, and the likelihood of one row."""
