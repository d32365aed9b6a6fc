"""Fail if a page of the rendered site links to a file or an anchor that the site lacks."""

import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links: list[str] = []
        self.anchors = {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attrs if name in ("href", "src") and value]
        self.anchors |= {value for name, value in attrs if name == "id" and value}


site, page, broken = Path(sys.argv[1]).resolve(), cache(Page), []
for path in (paths := sorted(site.rglob("*.html"))):
    for link in page(path).links:
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        base = site if url.path.startswith("/") else path.parent
        target = (base / unquote(url.path).lstrip("/")).resolve() if url.path else path
        if not target.exists() or (target.suffix == ".html" and unquote(url.fragment) not in page(target).anchors):
            broken.append(f"{path.relative_to(site)}: {link}")
print(*broken, f"{len(paths)} pages, {len(broken)} broken links", sep="\n")
sys.exit(bool(broken) or not paths)
