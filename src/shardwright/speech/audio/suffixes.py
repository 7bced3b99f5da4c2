"""Telling recordings by their names."""

_MEDIA = """
    3g2 3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dts eac3 flac flv m2ts m4a m4b m4v mka mkv mov mp2 mp3 mp4
    mpeg mpg mpga mxf oga ogg ogv opus sph spx vob w64 wav weba webm wma wmv wv
"""
MEDIA_SUFFIXES = frozenset(f".{suffix}" for suffix in _MEDIA.split())
"""A file with one of these is meant as a recording. .ts and .mts are left out, as they are also source code."""
