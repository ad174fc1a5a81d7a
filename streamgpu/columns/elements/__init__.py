"""Arrays of numbers as other libraries lay them out, and their conversion to words on the device."""
