"""What a server's reply says: whose fault a failure is, how long to wait, and what quota is left.

`errors` reads an error by its shape, and `shapes` finds the reply in an error or a response.
`reading` gives a reply its meaning, and `headers` reads its waits and quotas. What is particular to
a vendor is data, in `services`. Nothing here does I/O or imports a client, and nothing that a
server sends or an error holds can make it raise.
"""
