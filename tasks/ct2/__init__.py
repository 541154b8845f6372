"""Translation with CTranslate2: ct2-convert, translate and ct2-benchmark."""
