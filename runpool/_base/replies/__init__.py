"""What a server's reply says: whose fault a failure is, how long to wait, and what quota is left.

`clients` finds the reply in an error or a response, `reading` gives it a meaning, and `headers`
reads waits and quotas. What is particular to a vendor or a client is data, in `services`. Nothing
here does I/O or imports a client, and no reply can make it raise.
"""
