"""One file a method: its settings, its payload and its four steps."""

from fedekd_app.methods.released import restore_names

restore_names()
