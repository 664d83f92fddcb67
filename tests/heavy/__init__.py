"""Tests that need large libraries or a download. ``make test-libraries`` runs them, and ``make test`` does not."""
