"""The graph IR: capture, printing, checking, rewriting and export."""
