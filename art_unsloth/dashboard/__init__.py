"""The dashboard. `server` serves the page, `tabs` draws it, and the rest works without Gradio."""
