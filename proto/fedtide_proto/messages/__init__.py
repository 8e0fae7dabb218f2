"""What the server and the ClientApp say to each other, as Flower records."""
