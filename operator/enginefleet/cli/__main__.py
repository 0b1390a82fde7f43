from enginefleet.cli import app

app(prog_name="enginefleet")
