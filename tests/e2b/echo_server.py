"""A cell that answers each request to port 8000 with that request's head."""

import socket
import threading


def echo(listener):
    while True:
        with listener.accept()[0] as connection:
            head = b""
            while b"\r\n\r\n" not in head and (piece := connection.recv(4096)):
                head += piece
            status = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
            connection.sendall(status % len(head) + head)


threading.Thread(target=echo, args=[socket.create_server(("127.0.0.1", 8000))], daemon=True).start()
