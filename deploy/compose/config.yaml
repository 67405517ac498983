# Install-wide settings, as in docs/configuration.md. Flightdeck applies an edit in about a second.
{}
