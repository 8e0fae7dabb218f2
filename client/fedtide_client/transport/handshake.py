"""Finds out why a server cannot be reached, since gRPC reports every cause as "unavailable".

It makes a TLS handshake of its own and sends nothing through it.
"""

import socket
import ssl
import time

from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.proxy import Proxy, TunnelError
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import AUTHORITY, Identity

_SECONDS = 3.0
_ATTEMPTS = 5
_PAUSE_SECONDS = 0.2
# OpenSSL's X509_V_ERR numbers.
_NOT_YET_VALID, _EXPIRED, _WRONG_HOST, _WRONG_IP = 9, 10, 62, 64
_NOT_TLS = {"WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"}


def tls_context(identity: Identity | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if identity:
        identity.check_dates()
        context.load_verify_locations(identity.folder / AUTHORITY)
        context.load_cert_chain(identity.certificate_file, identity.key_file)
    return context


def check_handshake(options: ClientOptions) -> str | None:
    """Raise if trying again cannot help. Otherwise return what is wrong with the proxy, if anything is."""
    server, identity = options.server, options.identity
    context = tls_context(identity)
    try:
        if _hangs_up(server, context, options.proxy) and identity:
            raise InputError(
                f"The server at {server} does not accept {identity.certificate_file}, which is valid by this "
                "machine's clock. Check the clocks of both machines, and that nothing between them opens "
                "TLS connections."
            )
    except ssl.SSLCertVerificationError as error:
        if identity is None:
            raise InputError(
                f"The server at {server} requires TLS. Give this client its certificate with --certs "
                "(`certs` in Python)."
            ) from None
        raise InputError(_explain_bad_certificate(error.verify_code, server, identity)) from None
    except ssl.SSLError as error:
        if identity and error.reason in _NOT_TLS:
            raise InputError(
                f"The server at {server} does not use TLS, and a client with a certificate never sends plain "
                "text. Start the server with its certificates, or check the address."
            ) from None
    except TunnelError as error:
        return str(error)
    except OSError:
        pass
    return None


def _hangs_up(server: Address, context: ssl.SSLContext, proxy: Proxy | None) -> bool:
    """Whether the server hangs up after every handshake, which is how gRPC refuses a certificate."""
    for _ in range(_ATTEMPTS):
        with (
            (proxy.open_tunnel if proxy else socket.create_connection)(server, _SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=server.host) as secured,
        ):
            if secured.recv(1):
                return False
        time.sleep(_PAUSE_SECONDS)
    return True


def _explain_bad_certificate(code: int, server: Address, identity: Identity) -> str:
    subject = f"The certificate of the server at {server}"
    if code == _EXPIRED:
        return (
            f"{subject} has expired. Replace it with `fedtide certs renew --server` and restart the server."
        )
    if code == _NOT_YET_VALID:
        return f"{subject} is not valid yet. Set this machine's clock."
    if code in (_WRONG_HOST, _WRONG_IP):
        return (
            f"{subject} is not for the host name {server.host}. Connect to a name that `fedtide certs "
            f"list` shows, or add this one with `fedtide certs renew --server --host {server.host}`."
        )
    return (
        f"{subject} is from another certificate authority than {identity.folder / AUTHORITY}. "
        "Check the address, that both folders came from the same `fedtide certs init`, and that no proxy or "
        "load balancer between them opens TLS connections."
    )
