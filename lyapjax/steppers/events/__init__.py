"""Steppers for flows whose steps end at resets, switches or surface crossings."""
