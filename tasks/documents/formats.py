"""The text of each kind of document. Headings are as in Markdown, and a form feed ends a page."""

import contextlib
import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .. import InputError, read_text

_HEADING = re.compile(r"^#{1,6}[ \t]+(.+?)[ \t#]*$|^(\S.*)\n=+[ \t]*$", re.MULTILINE)
_FRONT_MATTER_TITLE = re.compile(r"---\n(?:(?!---).*\n)*?title:[ \t]*[\"']?(.+?)[\"']?[ \t]*\n")
FENCED_CODE = re.compile(r"^(```|~~~).*?^\1", re.MULTILINE | re.DOTALL)
_NOT_CONTENT = ("head", "script", "style", "template", "noscript", "nav", "svg")
_WORD_BREAKS = re.compile("[\x02\ufffe]")  # What pdfium has for a hyphen at the end of a line.


class Document(NamedTuple):
    text: str
    title: str | None = None
    pages_without_text: int = 0


def _plain(file: Path, encoding: str | None) -> Document:
    return Document(read_text(file, encoding))


def _markdown(file: Path, encoding: str | None) -> Document:
    text = "\n".join(re.split("\r\n?", read_text(file, encoding)))
    declared = _FRONT_MATTER_TITLE.match(text)
    return Document(text, declared[1] if declared else _first_heading(text))


def _first_heading(text: str) -> str | None:
    found = _HEADING.search(FENCED_CODE.sub("", text))
    return found[1] or found[2] if found else None


def _html(file: Path, encoding: str | None) -> Document:
    from bs4.dammit import EncodingDetector

    content = file.read_bytes()
    is_declared = not encoding and EncodingDetector.find_declared_encoding(content, is_html=True)
    return _from_html(content if is_declared else read_text(file, encoding))


def _from_html(html: str | bytes) -> Document:
    import bs4
    import markdownify

    page = bs4.BeautifulSoup(html, "lxml")
    title = "".join(each.get_text() for each in page.select("head > title", limit=1))
    for element in page.find_all(_NOT_CONTENT):
        element.decompose()
    converter = markdownify.MarkdownConverter(
        heading_style=markdownify.ATX,
        strip=["a", "img"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    text = converter.convert_soup(page).strip()
    return Document(text, title or _first_heading(text))


def _docx(file: Path, _: str | None) -> Document:
    import mammoth

    content = io.BytesIO(file.read_bytes())
    if not zipfile.is_zipfile(content):
        raise InputError("it is encrypted, damaged or no DOCX file. Save it again from Word")
    without_images = mammoth.images.img_element(lambda image: {})
    styles = "p[style-name='Title'] => h1:fresh"
    return _from_html(
        mammoth.convert(content, convert_image=without_images, style_map=styles).value
    )


def _pdf(file: Path, _: str | None) -> Document:
    import pypdfium2

    try:
        with contextlib.closing(pypdfium2.PdfDocument(file.read_bytes())) as pdf:
            pages = [page.get_textpage().get_text_range() for page in pdf]
            title = pdf.get_metadata_value("Title")
    except pypdfium2.PdfiumError as error:
        if re.search("password|security", str(error), re.IGNORECASE):
            raise InputError("it is encrypted. Save a copy without its password") from error
        raise InputError(f"it is damaged, or no PDF ({error})") from error
    if not "".join(pages).strip():
        raise InputError("it has no text, as is so with a scan. Run OCR on it, as with ocrmypdf")
    text = "".join(_WORD_BREAKS.sub("", page).replace("\f", "\n") + "\f" for page in pages)
    return Document(text, title, sum(not page.strip() for page in pages))


READERS: dict[str, Callable[[Path, str | None], Document]] = {
    **dict.fromkeys([".md", ".markdown", ".mdx"], _markdown),
    **dict.fromkeys([".txt", ".text", ".rst"], _plain),
    **dict.fromkeys([".html", ".htm", ".xhtml"], _html),
    ".docx": _docx,
    ".pdf": _pdf,
}
