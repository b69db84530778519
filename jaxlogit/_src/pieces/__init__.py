"""Further models and penalties, one a file, built on the classes that users' own are."""
