from enginefleet_engine.cpu_shims import absent_extensions

absent_extensions.install()
