"""`--supervisor`, on the launching side: handing a run to a host, and keeping in touch with it."""
