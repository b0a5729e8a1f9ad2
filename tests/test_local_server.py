"""`reg serve` on a laptop: one process, the default crisis replies, and a phone's browser."""

import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support import RELEASED, argv, dialogue, environment, free_port, kill, saved, wait_for
from upstream import WORDS, Upstream

pytestmark = pytest.mark.xdist_group("local server")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    without_ray = saved(tmp_path_factory.mktemp("path"), "raise ImportError", "ray.py").parent
    with Upstream() as upstream:
        words = argv("serve", RELEASED / "1/run", "--port", port := free_port(), "--llm-url", upstream.url)
        env = environment(PYTHONPATH=str(without_ray))
        process = psutil.Popen([*words, "--llm-model", "any"], env=env, stdout=subprocess.PIPE, text=True)
        try:
            assert "Serving" in process.stdout.readline()
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
                yield process, http, upstream
        finally:
            if process.poll() is None:
                kill(process)


def wait_until_queued(http, count):
    wait_for(lambda: f"reg_queued_requests {count}.0" in http.get("/metrics").text, 20)


def test_it_is_one_process_and_a_client_that_hangs_up_leaves_the_queue(served):
    process, http, _ = served
    body = '{"messages": [{"role": "user", "content": "wait"}]}'
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as impatient:
        impatient.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until_queued(http, 1)
    wait_until_queued(http, 0)
    assert (process.children(), http.get("/healthz").json()["status"]) == ([], "ok")


def test_a_crisis_reply_opens_at_its_top_on_a_small_phone_and_its_numbers_are_links(served):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 320, "height": 360})
        page.goto(str(served[1].base_url))
        expect(page.get_by_text("You are talking to an AI, not a person")).to_be_in_viewport()
        page.get_by_label("Your message").fill("My husband hits me and I am scared to go home")
        page.keyboard.press("Enter")
        expect(page.locator(".crisis")).to_contain_text("not your fault", timeout=30_000)
        reply, log = (page.locator(name).bounding_box() for name in (".crisis", "#log"))
        assert reply["height"] > log["height"]
        assert reply["y"] == pytest.approx(log["y"], abs=2)
        links = page.locator(".crisis a").evaluate_all("links => links.map((link) => link.href)")
        assert links == [
            "tel:911",
            "tel:999",
            "tel:112",
            "tel:18007997233",
            "tel:08082000247",
            "https://findahelpline.com/",
        ]


def test_sigterm_finishes_the_requests_in_hand(served):
    process, http, upstream = served
    with ThreadPoolExecutor(1) as pool:
        in_hand = pool.submit(http.post, "/v1/chat/completions", json={"messages": dialogue("wait")})
        wait_until_queued(http, 1)
        process.terminate()
        wait_for(lambda: http.get("/healthz").json()["status"] == "draining")
        assert http.get("/v1/models").status_code == 503
        upstream.release.set()
        assert in_hand.result().json()["choices"][0]["message"]["content"] == "".join(WORDS)
    assert process.wait(30) == 0
