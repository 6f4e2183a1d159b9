"""Open the page beside this script in a new browser, and print what it shows."""

from __future__ import annotations

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

from .browser import Server, launch


def serve_instead(page: Any, package: Path) -> None:
    """Answer the page's requests for onnxruntime-web from this folder."""
    server, allowed = Server(), {"Access-Control-Allow-Origin": "*"}
    server.hold_release(package)

    def answer(route: Any) -> None:
        name = route.request.url.rpartition("/")[2]
        if name.endswith(".wasm"):  # too large for the driver's pipe
            route.fulfill(status=307, headers={"Location": server.address + name, **allowed})
        else:
            route.fulfill(path=package / "dist" / name, content_type="text/javascript", headers=allowed)

    page.route(lambda address: address.startswith("https:"), answer)


def shown_by_page(settings: dict[str, Any], args: Any) -> tuple[str, dict[str, Any]]:
    """Its text, and its results."""
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        page = launch(playwright, args.browser, is_offline=bool(args.package)).new_page()
        if args.package:
            serve_instead(page, Path(args.package))
        page.goto(Path(__file__).resolve().with_suffix(".html").as_uri(), wait_until="commit")
        try:
            page.wait_for_function(
                "window.results", timeout=1000 * settings["timeout"] * settings["sessions"], polling=50
            )
        except Exception as error:
            is_reported = settings["failure"] == "hang" if "Timeout" in str(error) else "crashed" in settings["message"]
            return f"{error}\n{'REPRODUCED' if is_reported else 'CANNOT TELL'}", {"error": str(error).splitlines()[0]}
        return f"{page.inner_text('#details')}\n{page.inner_text('#verdict')}", page.evaluate("window.results")


def replay_page(settings: dict[str, Any]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", help="a folder such as node_modules/onnxruntime-web, to try that release")
    parser.add_argument("--browser", default="", help="the path of Chrome, Edge or Chromium")
    parser.add_argument("--save", help="write the page's results to this file, as JSON")
    args = parser.parse_args()
    try:
        text, results = shown_by_page(settings, args)
    except Exception as error:  # status 1 must only ever mean that the failure was seen
        text, results = f"CANNOT TELL: {error}", {}
    if args.save:
        Path(args.save).write_text(json.dumps(results), "utf-8")
    print(text.encode("ascii", "backslashreplace").decode())
    return {"REPRODUCED": 1, "NOT REPRODUCED": 0}.get(text.splitlines()[-1], 2)
