"""The RPCs that a lite server answers: a module of handlers for each subject, and the dispatcher that calls them."""
