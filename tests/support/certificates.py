"""A certificate authority that only the tests trust."""

import ssl

import trustme


class Authority:
    def __init__(self, file):
        self.file = file  # For ca_file.
        self._ca = trustme.CA()
        self._ca.cert_pem.write_to_path(file)

    def server(self, *hosts, not_before=None, not_after=None):
        """A server's TLS context, by default for the loopback names. The dates are datetimes."""
        hosts = hosts or ("localhost", "127.0.0.1", "::1")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._ca.issue_cert(*hosts, not_before=not_before, not_after=not_after).configure_cert(context)
        return context
