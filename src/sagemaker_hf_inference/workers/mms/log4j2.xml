<?xml version="1.0" encoding="UTF-8"?>
<!-- MMS's usual lines, on standard output alone: its own configuration also writes files. -->
<Configuration>
  <Appenders>
    <Console name="out" target="SYSTEM_OUT">
      <RegexFilter regex='\{"time": .*' onMatch="DENY" onMismatch="ACCEPT"/>
      <PatternLayout pattern='@PATTERN@'/>
    </Console>
    <!-- A worker's line that is JSON already. -->
    <Console name="json" target="SYSTEM_OUT">
      <RegexFilter regex='\{"time": .*' onMatch="ACCEPT" onMismatch="DENY"/>
      <PatternLayout pattern="%m%n"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <Root level="info">
      <AppenderRef ref="out"/>
      <AppenderRef ref="json"/>
    </Root>
  </Loggers>
</Configuration>
