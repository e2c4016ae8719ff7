"""Control flow whose predicate differs by lane."""
