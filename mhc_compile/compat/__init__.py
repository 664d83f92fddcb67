"""Every use of a private torch API, each behind one small function. ``tests/compat`` covers them."""
