"""Keep a search index in step with a folder of documents.

    batchmill run examples/search_index.py:index \\
        --set read-documents.input=docs embed.output='postgresql://localhost/app#pieces'
"""

from batchmill.tasks import Embed, ReadDocuments, SplitText

texts = ReadDocuments(input="docs")
pieces = SplitText(input=texts, size=800)
index = Embed(
    input=pieces, model="sentence-transformers/all-MiniLM-L6-v2", output="sqlite:///index.db#pieces"
)
