"""Works on whole directory trees. Start at `walking`, whose one walker the other modules are built on."""
