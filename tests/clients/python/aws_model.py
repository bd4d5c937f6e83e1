"""Serves moto's model of S3, which has the bucket settings that MinIO lacks, and prints its address."""

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

# The server handles one request at a time, because moto's put-if-absent is not atomic.
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=False)
print(f"127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
