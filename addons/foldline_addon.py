"""Foldline for people who already run mitmproxy. See docs/intercept.md.

mitmdump -s addons/foldline_addon.py --set foldline_upstream=https://api.openai.com/v1
"""

from foldline.server.intercept.script import Foldline

addons = [Foldline()]
