"""collector.py CERTIFICATE KEY: takes OTLP over HTTPS on port 4318, and prints what it is sent."""

import http.server
import ssl
import sys


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        print(self.path, self.rfile.read(int(self.headers["Content-Length"])), flush=True)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


server = http.server.HTTPServer(("127.0.0.1", 4318), Collector)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1], sys.argv[2])
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
