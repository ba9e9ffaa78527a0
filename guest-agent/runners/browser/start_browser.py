"""Starts Chromium, has it draw one page, and leaves it running for the snapshot."""

import os
import subprocess
import sys
import time

import browser

# Outside the root's overlay, so that no diff shows it.
PROFILE = "/dev/shm/chromium"
GATEWAY = "127.0.0.1:7879"
PATIENCE_SECONDS = 900

FLAGS = [
    # The VM is the sandbox, and its kernel has nothing to build another from.
    "--no-sandbox",
    "--disable-gpu",
    "--in-process-gpu",
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--hide-scrollbars",
    "--mute-audio",
    "--window-size=1280,720",
    # A renderer from before the snapshot would give every clone the same Math.random().
    "--disable-features=SpareRendererForSitePerProcess",
    f"--proxy-server={GATEWAY}",
    f"--remote-debugging-port={browser.PORT}",
    f"--user-data-dir={PROFILE}",
]

os.mkdir(PROFILE)
private = {"HOME": PROFILE, "TMPDIR": PROFILE, "LD_PRELOAD": "/usr/local/lib/oncevm/reseed.so"}
chromium = subprocess.Popen(
    ["/usr/lib/chromium/chromium-headless-shell", *FLAGS], env={**os.environ, **private}, cwd="/"
)
while not os.path.exists(f"{PROFILE}/DevToolsActivePort"):
    if chromium.poll() is not None:
        sys.exit(f"Chromium ended with status {chromium.returncode}")
    time.sleep(0.2)
with browser.open("data:text/html,<h1>Text</h1><script>1</script>", PATIENCE_SECONDS) as page:
    page.screenshot()
