"""The objective: a design, a model and a penalty as one problem."""
