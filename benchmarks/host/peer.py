"""The server that a user would write: FastAPI around sentence-transformers, computing with ONNX Runtime.

sentence-transformers' own ONNX back end needs Optimum, which does not install beside transformers 5. So the session
takes the place of the encoder here, as it does there, and tokenising, pooling and `encode` are the library's own.
"""

import argparse
import asyncio
import base64
import sys

import onnxruntime
import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer

from benchmarks.models.cases import MINILM, minilm_onnx
from ragtune import network


class Request(BaseModel):
    input: str


def on_onnx_runtime(threads: int) -> SentenceTransformer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session, model = onnxruntime.InferenceSession(minilm_onnx(), options), SentenceTransformer(MINILM, device="cpu")
    names = [each.name for each in session.get_inputs()]

    def forward(features: dict, **options: object) -> dict:
        tokens = session.run(None, {name: features[name].numpy() for name in names})[0]
        return {**features, "token_embeddings": torch.from_numpy(tokens)}

    model[0].forward = forward
    torch.set_num_threads(1)  # It only pools, and its threads would spin against the session's.
    return model


def create_app(model: SentenceTransformer, way: str) -> FastAPI:
    app, waiting = FastAPI(), []

    def answer(vector: object) -> JSONResponse:
        return JSONResponse({"data": [{"embedding": base64.b64encode(vector.tobytes()).decode()}]})

    def in_threads(request: Request) -> JSONResponse:
        return answer(model.encode(request.input))

    async def in_turn(request: Request) -> JSONResponse:
        return answer(model.encode(request.input))

    async def batched(request: Request) -> JSONResponse:
        waiting.append((request.input, future := asyncio.get_running_loop().create_future()))
        async with running:
            if not future.done():
                texts, futures = zip(*waiting, strict=True)
                waiting.clear()
                for each, vector in zip(
                    futures, await asyncio.to_thread(model.encode, list(texts), batch_size=8), strict=True
                ):
                    each.set_result(vector)
        return answer(future.result())

    running = asyncio.Lock()
    app.post("/v1/embeddings")({"threads": in_threads, "in_turn": in_turn, "batched": batched}[way])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way")
    parser.add_argument("threads", type=int)
    arguments = parser.parse_args()
    app, listener = create_app(on_onnx_runtime(arguments.threads), arguments.way), network.listen()
    print(f"serving at {network.url_of(listener)}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])
