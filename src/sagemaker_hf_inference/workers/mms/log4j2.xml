<?xml version="1.0" encoding="UTF-8"?>
<!-- MMS's usual lines, on standard output alone: its own configuration also writes files. -->
<Configuration>
  <Appenders>
    <Console name="out" target="SYSTEM_OUT">
      <PatternLayout pattern="@PATTERN@"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <Root level="info">
      <AppenderRef ref="out"/>
    </Root>
  </Loggers>
</Configuration>
