"""A stand-in for ssh whose commands, like real ones, are no descendants of the caller.

So `ddp run` cannot end them itself, and it learns of their end only while the host has its links.
Run as a program, this file is the client.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import uuid


class RemoteLogins:
    def __init__(self, lab, folder):
        self._lab, self._closing, self._cut_off = lab, threading.Event(), set()
        self._address = f"{lab.folder}/logins-{uuid.uuid4().hex}"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(self._address)
        self._server.listen()
        client = folder / "ssh"
        client.write_text(f'#!/bin/sh\nexec {sys.executable} -IS {__file__} {self._address} "$@"\n')
        client.chmod(0o755)
        agents = ("PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent", "HYDRA_LAUNCHER_EXEC")
        self.variables = dict.fromkeys(agents, str(client))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_off(self, host):
        self._cut_off.add(host)
        self._lab.set_links(host, "down")

    def reconnect(self, host):
        self._lab.set_links(host, "up")
        self._cut_off.remove(host)

    def close(self):
        self._closing.set()
        self._server.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError), self._server:
            while True:
                threading.Thread(target=self._serve, args=self._server.accept()[:1]).start()

    def _serve(self, client):
        request, streams, _, _ = socket.recv_fds(client, 1 << 20, 3)
        words, env, folder = json.loads(request)
        host = next(word for word in words if not word.startswith("-"))
        code = 255
        if host not in self._cut_off:
            stdio = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
            code = subprocess.call([self._lab.ssh, *words], env=env, cwd=folder, **stdio)
        while host in self._cut_off and not self._closing.wait(0.1):
            pass
        with contextlib.suppress(OSError), client:
            client.sendall(bytes([code % 256]))
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        request = json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()])
        socket.send_fds(server, [request.encode()], [0, 1, 2])
        sys.exit(*server.recv(1) or [255])
