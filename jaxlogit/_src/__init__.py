"""The implementation. Nothing here is public: import from `jaxlogit`."""
