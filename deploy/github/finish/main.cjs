// An action has to have a main step. This one is used only for its post step.
