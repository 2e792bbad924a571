"""Factories, fakes and reference implementations shared by the test modules."""
