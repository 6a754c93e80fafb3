"""Other libraries' call shapes, served by kvgrove: change the import and keep the program."""
