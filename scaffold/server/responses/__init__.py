"""The Responses API: a request becomes a chat, and the answer becomes items and events."""
