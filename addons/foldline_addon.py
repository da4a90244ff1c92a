"""Foldline for people who already run mitmproxy. See docs/intercept.md.

mitmdump -s addons/foldline_addon.py
"""

from foldline.server.intercept.script import Foldline

addons = [Foldline()]
