"""What server and clients share: the wire schema, the tensor codec and the message vocabulary."""
