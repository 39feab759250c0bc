## TCP, sockets and the progress engine.
