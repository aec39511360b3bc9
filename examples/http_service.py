"""Serve a tabular model over HTTP: `python examples/http_service.py model.safetensors`.

POST a JSON list of records, such as [{"size": 120, "town": "Bern"}]. The application is WSGI, so in production a server
such as gunicorn runs it: `gunicorn 'http_service:create_app("model.safetensors")'`.
"""

import argparse
import json
from wsgiref.simple_server import make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import deltaprop as dp

MAX_BODY_BYTES = 10 << 20


def create_app(model_path: str) -> WSGIApplication:
    model = dp.load(model_path)

    def predict_records(body: bytes) -> dict[str, list[object]]:
        records = json.loads(body)
        if not isinstance(records, list) or not records or not all(isinstance(record, dict) for record in records):
            raise ValueError("The body must be a non-empty JSON list of objects.")
        if not isinstance(model, dp.TabularClassifier):
            return {"predictions": model.predict(records).tolist()}
        probabilities, classes = model.predict_proba(records), model.classes_
        labels = classes[probabilities.argmax(axis=1)]
        return {"predictions": labels.tolist(), "classes": classes.tolist(), "probabilities": probabilities.tolist()}

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        try:
            if environ["REQUEST_METHOD"] != "POST" or not 0 < int(environ.get("CONTENT_LENGTH") or 0) <= MAX_BODY_BYTES:
                raise ValueError(f"Expected a POST request with a body of at most {MAX_BODY_BYTES:,} bytes.")
            status, result = "200 OK", predict_records(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        except ValueError as error:
            status, result = "400 Bad Request", {"error": str(error)}
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(result).encode()]

    return handle_request


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a tabular model on localhost.")
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    with make_server("127.0.0.1", arguments.port, create_app(arguments.model)) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
