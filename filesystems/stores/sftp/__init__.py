"""Serves SFTP through asyncssh, with sshfs's options.

Start with `server`, which has the backend. `session` keeps the connection, `host_keys` checks the server's identity,
`files` reads and writes, and `recovery` finds out what a dropped connection has done to a file.

Servers often say only "Failure", so no error is read by its text.
"""
