"""Secure aggregation that survives drop-outs (Bonawitz et al., 2017), for an honest but curious server.

Each client adds a mask of its own to its vector, and one for each peer, which that peer subtracts. The seeds
of both kinds are shared among the peers, so the server can remove the masks that the sum still holds.

| Step      | The server sends                 | The client answers                                     |
|-----------|----------------------------------|--------------------------------------------------------|
| advertise | an ordinary request for work     | two fresh public keys. It keeps the result of the work |
| share     | everybody's public keys          | shares of its two seeds, encrypted for each peer       |
| mask      | its peers' shares, and a weight  | its weighted result, masked                            |
| unmask    | whose masked results have come   | for each peer, its share of one seed and never of both |

The work comes first so that slow and failing clients drop out before they count toward the threshold.
"""
